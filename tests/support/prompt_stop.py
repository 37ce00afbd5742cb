"""An SGLang plugin for every test server: notice SIGTERM at once, not at the next 5 s poll."""

import asyncio

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    target = "sglang.srt.managers.tokenizer_manager.TokenizerManager.sigterm_watchdog"
    HookRegistry.register(target, _watch_closely, HookType.AROUND)


async def _watch_closely(original, manager):
    while not manager.gracefully_exit:
        await asyncio.sleep(0.1)
    await original(manager)
