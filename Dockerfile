# The daemon and weightctl. The container's runtime supplies the GPU's driver.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ARG TORCH=2.13.0
# Another index to take torch from, such as the one with its much smaller CPU build.
ARG TORCH_INDEX_URL=
# Without a C compiler the package has no gate, and no CUDA context can sleep.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/weighthost
RUN /opt/weighthost/bin/pip install --no-cache-dir \
    ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "torch==$TORCH"
COPY . /src
RUN /opt/weighthost/bin/pip install --no-cache-dir "/src[hub,storage]"

FROM ${BASE}
# The chart's numbers.
RUN groupadd --gid 10700 weighthostd \
    && groupadd --gid 10701 weighthost \
    && groupadd --gid 10702 weighthost-load \
    && useradd --uid 10700 --gid 10700 --no-create-home --home-dir /tmp weighthostd \
    && install -d -o 10700 -g 10700 /run/weighthost /var/cache/weighthost /var/lib/weighthost
COPY --from=build /opt/weighthost /opt/weighthost
ENV PATH=/opt/weighthost/bin:$PATH \
    WEIGHTHOST_SOCKET=/run/weighthost/weighthost.sock \
    STATE_DIRECTORY=/var/lib/weighthost \
    HF_HOME=/var/cache/weighthost \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A number, since the kubelet cannot tell that a name is not root's.
USER 10700:10700
HEALTHCHECK --timeout=15s CMD ["weightctl", "wait", "--timeout", "5"]
CMD ["weighthostd", "--attach-group", "10701", "--load-group", "10702"]
