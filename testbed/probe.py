"""Asks daemons for their status from inside a test host: a state folder in, a pickle in hex out."""

import pickle
import sys

from moniqua.api.client import Client
from moniqua.errors import MoniquaError

if __name__ == "__main__":
    for line in sys.stdin:
        try:
            with Client.of_state(line.strip()) as client:
                print(pickle.dumps(client.status()).hex(), flush=True)
        except MoniquaError:
            print(pickle.dumps(None).hex(), flush=True)
