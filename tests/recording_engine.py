"""The scripted engine, with a `body` event for each streamed request and the number in flight."""

import sys

import scripted_engine

COMMAND = (sys.executable, __file__)


class RecordingServer(scripted_engine.Server):
    async def generate(self, request, is_chat, writer):
        if request["stream"]:
            scripted_engine.log_event("body", body=request, in_flight=self.in_flight)
        await super().generate(request, is_chat, writer)


if __name__ == "__main__":
    scripted_engine.Server = RecordingServer
    scripted_engine.main()
