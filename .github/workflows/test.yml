# The tests that need nothing but Rust and a GPU driver. `.ci/run` has the rest.
name: Test

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - name: Install software Vulkan
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers libvulkan1
      - run: rustup update stable && rustup default stable
      - name: Check that the GPU tests will not skip
        run: cargo run --locked -- run --device gpu --chat "What is 17 + 25?"
      - run: cargo test --locked --workspace --no-fail-fast
      - if: github.ref_type == 'tag'
        run: tools/archive.sh
      - if: github.ref_type == 'tag'
        uses: actions/upload-artifact@v4
        with:
          name: moonwell-${{ runner.os }}
          path: target/archives/*.tar.gz
