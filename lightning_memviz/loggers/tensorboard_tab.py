"""This is the Memory tab, which TensorBoard finds through an entry point. It loads neither torch nor Lightning."""

import base64
import hashlib
import re
import zlib
from importlib import resources
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import wrappers

from lightning_memviz.loggers import TENSORBOARD_PLUGIN, TENSORBOARD_TAG

_MAX_PAGE_BYTES = 64 * 2**20  # a small blob in an event file can unpack to any size
_GZIP = 31  # zlib's `wbits` for that format
_SCRIPT = re.compile(rb"<script>(.*?)</script>", re.DOTALL)
# An event file can hold anything, so its page must never get TensorBoard's origin. The tab's frame is sandboxed, but
# TensorBoard allows no sandbox in a header. So anywhere else, this turns the rest of the page into hidden text.
_GUARD = b"""<!doctype html><script>
if (origin !== "null") document.write("<p>Open this report in TensorBoard's Memory tab.</p><plaintext hidden>");
</script>"""


class MemoryTab(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = TENSORBOARD_PLUGIN

    def __init__(self, context: Any) -> None:
        self._provider = context.data_provider

    def is_active(self) -> bool:
        return False  # TensorBoard shows the tab by itself once a run has data for this plugin

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/tab.js", tab_name="Memory", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {"/tab.js": self._module, "/runs": self._runs, "/report": self._report}
        return {path: wrappers.Request.application(handler) for path, handler in routes.items()}

    def _module(self, request: wrappers.Request) -> Any:
        script = resources.files("lightning_memviz.loggers").joinpath("tensorboard_tab.js").read_bytes()
        return http_util.Respond(request, script, "text/javascript")

    def _runs(self, request: wrappers.Request) -> Any:
        """Answers with the names of the runs, the newest first."""
        pages = self._latest(request)
        return http_util.Respond(request, sorted(pages, key=lambda run: -pages[run].wall_time), "application/json")

    def _report(self, request: wrappers.Request) -> Any:
        datum = self._latest(request).get(request.args.get("run", ""))
        if datum is None:
            return http_util.Respond(request, "This run has no memory report.", "text/plain", code=404)
        packed = self._provider.read_blob(plugin_util.context(request.environ), blob_key=datum.values[0].blob_key)
        page = _GUARD + zlib.decompressobj(wbits=_GZIP).decompress(packed, _MAX_PAGE_BYTES)
        hashes = [base64.b64encode(hashlib.sha256(script).digest()).decode() for script in _SCRIPT.findall(page)]
        return http_util.Respond(request, page, "text/html", csp_scripts_sha256s=hashes)

    def _latest(self, request: wrappers.Request) -> dict[str, Any]:
        found = self._provider.read_blob_sequences(
            plugin_util.context(request.environ),
            experiment_id=plugin_util.experiment_id(request.environ),
            plugin_name=TENSORBOARD_PLUGIN,
            downsample=1,
        )
        return {run: tags[TENSORBOARD_TAG][-1] for run, tags in found.items() if tags.get(TENSORBOARD_TAG)}
