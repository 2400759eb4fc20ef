"""Runs each architecture in a forked process with limited memory and time, and prints the counts."""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch
import transformers

from engines.sweep.compare import compare
from engines.sweep.models import model_classes

MEMORY = 4 * 2**30  # on top of what the imports take
SECONDS = 60  # of CPU time


def main():
    parser = argparse.ArgumentParser(prog="python -m engines.sweep", description=__doc__)
    parser.add_argument("model_types", nargs="*", help="the default is all")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count()))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    compare("llama")  # so that the children inherit all that is imported on first use
    gc.freeze()

    verdicts = Counter()
    for model_type, outcomes in _run_all(arguments.model_types or list(model_classes()), arguments.jobs):
        verdict = _verdict(outcomes)
        verdicts[verdict] += 1
        unusual = {trial: outcome for trial, outcome in outcomes.items() if outcome != "equal"}
        equal = len(outcomes) - len(unusual)
        print(f"{model_type}: {verdict} ({equal} equal) {json.dumps(unusual) if unusual else ''}", flush=True)
    print(f"\ntransformers {transformers.__version__}, {verdicts.total()} architectures")
    for verdict, count in verdicts.most_common():
        print(f"{count:5} {verdict}")
    return 1 if verdicts["FAILED"] or set(verdicts) <= {"unbuilt"} else 0


def _verdict(outcomes):
    """The worst outcome of an architecture's trials."""
    for kind in ("FAILED", "unbuilt", "refused", "equal", "unused", "unpackable"):
        for outcome in outcomes.values():
            if outcome.startswith(kind):
                return outcome if kind == "refused" else kind
    raise ValueError(outcomes)


def _run_all(model_types, jobs):
    context = multiprocessing.get_context("fork")
    waiting, running = model_types[::-1], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_run_one, args=(waiting[-1], sender))
            process.start()
            sender.close()
            running[receiver] = waiting.pop(), process
        for receiver in wait(list(running)):
            model_type, process = running.pop(receiver)
            try:
                outcomes = receiver.recv()
            except EOFError:
                outcomes = {"run": "FAILED: the process died"}
            process.join()
            yield model_type, outcomes


def _run_one(model_type, sender):
    def out_of_time(*_):
        raise TimeoutError(f"over {SECONDS} s")

    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, out_of_time)
    signal.setitimer(signal.ITIMER_PROF, SECONDS, 1)
    sender.send(compare(model_type))


if __name__ == "__main__":
    sys.exit(main())
