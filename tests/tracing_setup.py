"""What a user's program does to turn tracing on. Spans go to the file that SPAN_LOG names."""

import json
import os

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

from tests.harness import Log


class ToLog(SpanExporter):
    def export(self, spans):
        for span in spans:
            Log(os.environ["SPAN_LOG"]).add(json.dumps(json.loads(span.to_json())))


provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ToLog()))
trace.set_tracer_provider(provider)
