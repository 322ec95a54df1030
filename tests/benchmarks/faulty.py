"""Engines that fail. They stand apart so that a fresh process can import them quickly."""

import os


def open_wrong(path, threads):
    return lambda x: (x[:, :3],)


def open_crashing(path, threads):
    os._exit(1)
