#!/bin/sh
# Makes sure that `rushlight devices` finds an adapter. If there is none, installs a software Vulkan
# driver where that needs no password, and otherwise prints the command that will.
# Usage: ensure-adapter.sh PATH_TO_RUSHLIGHT
set -eu
rushlight=$1

has() { command -v "$1" >/dev/null 2>&1; }

"$rushlight" devices >/dev/null 2>&1 && exit 0

if has apt-get; then
    install="apt-get update -qq && apt-get install -y -qq --no-install-recommends mesa-vulkan-drivers libvulkan1"
elif has dnf; then
    install="dnf install -y mesa-vulkan-drivers vulkan-loader"
elif has pacman; then
    install="pacman -S --needed --noconfirm vulkan-swrast vulkan-icd-loader"
else
    exec "$rushlight" devices
fi

echo "No WebGPU adapter was found, so a software Vulkan driver is needed." >&2
if [ "$(id -u)" = 0 ]; then
    DEBIAN_FRONTEND=noninteractive sh -c "$install"
elif has sudo && sudo -n true 2>/dev/null; then
    sudo -n DEBIAN_FRONTEND=noninteractive sh -c "$install"
else
    printf "Install it with this command, then run make again:\n\n    sudo sh -c '%s'\n\n" "$install" >&2
    exit 1
fi
exec "$rushlight" devices
