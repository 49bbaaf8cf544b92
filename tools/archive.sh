#!/usr/bin/env bash
# Builds a release for this machine, and prints the path of its archive.
set -euo pipefail
cd "$(dirname "$0")/.."

target=${CARGO_TARGET_DIR:-target}
cargo build --release --locked --package moonwell
name=$("$target/release/moonwell" --version | tr ' ' -)-$(rustc --print host-tuple)
folder=$target/archives/$name
rm -rf "$folder"
mkdir -p "$folder/completions"
cp -R "$target/release/moonwell" README.md LICENSE-* docs "$folder"
strip "$folder/moonwell"
for shell in bash fish zsh; do
    "$folder/moonwell" completions $shell >"$folder/completions/moonwell.$shell"
done
tar -czf "$folder.tar.gz" -C "$target/archives" "$name"
echo "$folder.tar.gz"
