"""ultralytics: a pickled module, whose layers the predictor fuses."""

import json
import sys

import torch
from ultralytics import YOLO
from ultralytics.utils import ASSETS

if sys.argv[1] == "make":
    torch.manual_seed(0)
    made = YOLO("yolo11n.yaml")
    # Untrained statistics would give every image the same answer.
    for layer in made.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    made.model.train()(torch.rand(4, 3, 160, 160))
    made.save("yolo.pt")
    sys.exit()

model = YOLO("yolo.pt")
for _ in sys.stdin:
    (result,) = model(ASSETS / "bus.jpg", imgsz=160, conf=1e-5, max_det=5, device=sys.argv[1])
    # It keeps the model as it was loaded, and calls a fused copy.
    both = torch.nn.ModuleList([model.model, model.predictor.model.model])
    weights = sum(each.nbytes for each in both.parameters())
    print(json.dumps({"answer": result.boxes.data.tolist(), "weights": weights}), flush=True)
