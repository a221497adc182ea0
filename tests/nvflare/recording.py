"""A controller that records each request to the sites, and their replies."""

import pickle
from pathlib import Path

from sgbt.nvflare import CoordinatorController


class RecordingController(CoordinatorController):
    def control_flow(self, abort_signal, fl_ctx):
        engine, exchanges = fl_ctx.get_engine(), []
        send_request = engine.send_aux_request

        def send_and_record(sites, topic, request, *arguments):
            # A request without valid signatures is what another site could send.
            if not exchanges:
                unsigned = type(request)({"payload": request["payload"], "signatures": {}})
                replies = send_request(sites, topic, unsigned, *arguments)
                exchanges.append((request["payload"], replies))
            replies = send_request(sites, topic, request, *arguments)
            exchanges.append((request["payload"], replies))
            return replies

        engine.send_aux_request = send_and_record
        try:
            super().control_flow(abort_signal, fl_ctx)
        finally:
            del engine.send_aux_request
        Path(self.output_directory, "exchanges.pickle").write_bytes(pickle.dumps(exchanges))
