"""Celery, with folders for its broker and its results. Each forked worker loads on first use."""

import functools
import os

from celery import Celery

FOLDER = os.environ["QUEUE"]
os.makedirs(f"{FOLDER}/results", exist_ok=True)
app = Celery(broker="filesystem://", backend=f"file://{FOLDER}/results", set_as_current=False)
app.conf.worker_prefetch_multiplier = 1
app.conf.broker_transport_options = {
    "data_folder_in": FOLDER,
    "data_folder_out": FOLDER,
    "control_folder": f"{FOLDER}/control",
    "polling_interval": 0.05,
}


@functools.cache
def loaded():
    from classifier import Classifier

    return Classifier()


@app.task(name="classify")
def classify():
    return loaded()()
