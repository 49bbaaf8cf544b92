#!/usr/bin/env bash
# Builds a release for this machine, and prints the path of its archive.
set -euo pipefail
cd "$(dirname "$0")/.."

target=${CARGO_TARGET_DIR:-target}
cargo build --profile archive --locked --package moonwell
name=$("$target/archive/moonwell" --version | tr ' ' -)-$(rustc --print host-tuple)
folder=$target/archives/$name
rm -rf "$folder"
mkdir -p "$folder/completions"
cp "$target/archive/moonwell" "$folder"
# The docs, and what they link to.
tar -cf - README.md CHANGELOG.md LICENSE-* docs tests/reference/README.md storage/examples/tar.rs | tar -xf - -C "$folder"
for shell in bash fish zsh; do
    "$folder/moonwell" completions $shell >"$folder/completions/moonwell.$shell"
done
tar -czf "$folder.tar.gz" -C "$target/archives" "$name"
echo "$folder.tar.gz"
