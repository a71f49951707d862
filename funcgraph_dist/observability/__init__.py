"""OpenTelemetry traces and Prometheus metrics. Each module needs its extra, and nothing below imports them."""
