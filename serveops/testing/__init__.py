"""Conformance cases, a runner for them on any backend, and a statistical test for samplers."""

from serveops.testing.sampler_check import SamplerReport, check_sampler

__all__ = ["SamplerReport", "check_sampler"]
