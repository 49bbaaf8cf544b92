# `.ci/run` has the lints, and all the tests on Linux. This adds Apple Silicon, and releases.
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
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - name: Install software Vulkan
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers libvulkan1
      - name: Install what the tests run beside
        if: runner.os == 'macOS'
        run: .ci/macos
      - run: rustup update stable && rustup default stable
      - name: Doctor, which must have tried a GPU
        run: cargo run --locked -- doctor | tee doctor.txt && grep -q '^GPU 0' doctor.txt
      - run: cargo test --locked --workspace --no-fail-fast 2>&1 | tee tests.txt
      - name: Nothing was skipped, but what needs Linux, a real GPU's matrix units, or Moonshot's files
        if: runner.os == 'macOS'
        run: "! grep SKIPPED tests.txt | grep -Ev 'only Linux|unshare|dbus-daemon|MOONWELL_K3_DATA|matrix units'"
      - if: github.ref_type == 'tag'
        run: tools/archive.sh
      - if: github.ref_type == 'tag'
        uses: actions/upload-artifact@v4
        with:
          name: moonwell-${{ runner.os }}
          path: target/archives/*.tar.gz

  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --notes 'See CHANGELOG.md.'
      - run: gh release upload "$GITHUB_REF_NAME" ./*.tar.gz --clobber
