#!/bin/sh
# Usage: images.sh FOLDER. Builds the Dockerfile on the Debian in FOLDER/base.tar, with no registry,
# and leaves that image and the one for a pod's sandbox in FOLDER/images.
set -eu
[ $$ = 1 ] || exec unshare --mount --pid --fork --kill-child --mount-proc "$0" "$@"

folder=$(realpath "$1")
scratch=$(mktemp -d "$folder/build.XXXXXX")
trap 'umount -R /var/lib; rm -rf "$scratch"' EXIT
mount --bind "$scratch" /var/lib
mkdir /var/lib/tmp /var/lib/images /var/lib/wheels
export TMPDIR=/var/lib/tmp BUILDAH_ISOLATION=chroot
# buildah does not start without netavark, though the build sets up no network.
export CONTAINERS_HELPER_BINARY_DIR="$folder/tools/lib/podman"
# This policy refuses every image that is not in the build's own storage.
export HOME=/var/lib/home
mkdir -p $HOME/.config/containers
echo '{"default": [{"type": "reject"}],
    "transports": {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}}}' \
    > $HOME/.config/containers/policy.json

buildah() {
    command buildah --root /var/lib/storage --runroot /var/lib/run --storage-driver overlay "$@"
}

base=$(buildah from scratch)
buildah add --quiet "$base" "$folder/base.tar" /
buildah config --env PATH=/usr/sbin:/usr/bin --env PIP_FIND_LINKS=/wheels --cmd 'sleep infinity' "$base"
buildah commit --quiet --rm "$base" localhost/base

# pip trusts the same certificates as outside, and finds the same wheels. The build needs far
# fewer files and processes than buildah would ask for.
certificates=/etc/ssl/certs/ca-certificates.crt
buildah build --pull=never --network host --format docker --tag localhost/weighthost \
    --ulimit nofile=4096:4096 --ulimit nproc=4096:4096 \
    --volume "$certificates:$certificates:ro" \
    --volume "${PIP_FIND_LINKS:-/var/lib/wheels}:/wheels:ro" \
    --build-arg BASE=localhost/base \
    --build-arg "TORCH=$TORCH" --build-arg "TORCH_INDEX_URL=$TORCH_INDEX_URL" .

for name in base weighthost; do
    buildah push --quiet "localhost/$name" "docker-archive:/var/lib/images/$name.tar:localhost/$name:test"
done
rm -rf "$folder/images"
mv "$scratch/images" "$folder/images"
