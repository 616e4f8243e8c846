# Usage: sh unpack-debs.sh DIR PACKAGE...
# Unpacks Debian packages, and those they need that are not installed, under DIR.
# It changes nothing outside DIR, so it does not need root.
set -eu
dir=$1
shift
mkdir -p "$dir/apt/lists/partial" "$dir/apt/archives/partial"
apt_get() {
	apt-get -qq -o "Dir::State::Lists=$dir/apt/lists" -o "Dir::Cache=$dir/apt" -o Debug::NoLocking=true "$@"
}
apt_get update
apt_get install --download-only --reinstall --no-install-recommends "$@"
for deb in "$dir"/apt/archives/*.deb; do
	dpkg-deb --extract "$deb" "$dir"
done
rm -rf "$dir/apt"
