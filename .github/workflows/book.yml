name: Book

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: book-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  build:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Debian, for its Chromium and its Arm tools
    timeout-minutes: 45
    env:
      XDG_CACHE_HOME: /tmp/cache
      PIP_NO_CACHE_DIR: "1" # the runner has 14 GB, and pip would keep a second copy of PyTorch
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/cache@v5
        with:
          path: /tmp/cache/d2py
          key: assets-${{ hashFiles('d2py/book/assets.py') }}
      - name: make lint types test book test-site
        run: |
          git config --global --add safe.directory '*'
          .ci/run
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html

  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
