"""Asks daemons for their status from inside a test host: a state folder in, a line of JSON out."""

import json
import sys
from dataclasses import asdict

from moniqua.api.client import Client
from moniqua.errors import MoniquaError

if __name__ == "__main__":
    for line in sys.stdin:
        try:
            with Client.of_state(line.strip()) as client:
                print(json.dumps(asdict(client.status())), flush=True)
        except MoniquaError:
            print("null", flush=True)
