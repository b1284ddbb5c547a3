"""A benchmark run as JSON, as a Markdown table and as a chart."""
