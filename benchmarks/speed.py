"""`make bench`: forechart beside each baseline in one run, with a check that their outputs agree."""

import sys

import speed_cohort
import speed_encoding
import speed_matching
import speed_networks
import speed_runs
import speed_scale
import speed_service
import speed_shared
import speed_tables
import speed_terms
import speed_warehouse

BENCHMARKS = {
    "end-to-end": speed_runs.end_to_end,
    "first-run": speed_runs.first_run,
    "windows": speed_tables.windows,
    "cohort": speed_cohort.cohort,
    "matching": speed_matching.matching,
    "bootstrap": speed_tables.bootstrap,
    "encoding": speed_encoding.encoding,
    "encoder-start": speed_encoding.encoder_start,
    "terms": speed_terms.terms,
    "mihst": speed_networks.mihst,
    "attention": speed_networks.attention,
    "lab-encoder": speed_networks.lab_encoder,
    "training-step": speed_networks.training_step,
    "following": speed_networks.following,
    "service": speed_service.service,
    "busy": speed_shared.busy_machine,
    "reading": speed_scale.reading,
    "worklist": speed_warehouse.worklist,
    "second-night": speed_warehouse.second_night,
    "growth": speed_scale.growth,
    "paper-size": speed_scale.paper_size,
    "extremes": speed_scale.extremes,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"No benchmark is named {unknown.pop()}. They are: {', '.join(BENCHMARKS)}.")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
