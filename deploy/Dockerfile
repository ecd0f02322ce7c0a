# From the root of the repository: docker build -f deploy/Dockerfile -t gpuwarden:1.0.0 .
# The image holds no NVIDIA software. The NVIDIA runtime brings the node's own NVML and nvidia-smi.

# The full image has a compiler, for platforms on which a dependency has no wheel.
FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/gpuwarden \
    && /opt/gpuwarden/bin/pip install --no-cache-dir -c /source/constraints.txt /source

FROM python:3.11-slim-bookworm
RUN groupadd --gid 10001 gpuwarden \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/gpuwarden --no-create-home gpuwarden \
    && install -d -o gpuwarden -g gpuwarden /var/lib/gpuwarden
COPY --from=build /opt/gpuwarden /opt/gpuwarden
# XDG_STATE_HOME makes /var/lib/gpuwarden the default state_dir.
ENV PATH=/opt/gpuwarden/bin:$PATH XDG_STATE_HOME=/var/lib PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["gpuwarden"]
CMD ["--help"]
