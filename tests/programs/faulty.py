"""The classifier under `verify_every`, with workers that flip a bit of every gradient."""

import argparse
import functools
import os
import sys

import classifier
import rig
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--every", type=int, default=1)
parser.add_argument("--workers", type=int, nargs="*", default=[])
parser.add_argument("--local-rank")
parser.add_argument("--since", type=int, default=0)
parser.add_argument("--at-random", action="store_true")
args, sys.argv[1:] = parser.parse_known_args()
LOCAL_RANK = os.environ.get("LOCAL_RANK")  # Joining removes it.


def flip(gradient):
    rig.record(event="backward", step=rig.current_step)
    if rig.WORKER not in args.workers or rig.current_step < args.since:
        return gradient
    if args.local_rank not in (None, LOCAL_RANK):
        return gradient
    flipped = gradient.clone()
    flipped.view(torch.int32)[0] ^= 1 + int.from_bytes(os.urandom(2)) if args.at_random else 1
    return flipped


def make_model(width, make=classifier.make_model):
    model = make(width)
    model[4].bias.register_hook(flip)
    return model


classifier.make_model, rig.join = make_model, functools.partial(rig.join, verify_every=args.every)
classifier.main()
