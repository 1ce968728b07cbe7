"""A fleet on skewed data, against one machine that has all of it. See docs/benchmarks.md."""

import benchmarks.race  # noqa: F401  # It turns off the telemetry of ONNX Runtime, before that is imported.
