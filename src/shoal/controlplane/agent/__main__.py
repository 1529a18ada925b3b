"""An agent on the coordinator's own machine, with its configuration in the environment."""

import asyncio
import os

import msgspec

from shoal.common.control.messages import AGENT_VARIABLE, AgentConfig
from shoal.controlplane.agent.agent import Agent
from shoal.controlplane.agent.discovery import FolderDiscovery

config = msgspec.json.decode(os.environ.pop(AGENT_VARIABLE), type=AgentConfig)
asyncio.run(Agent(FolderDiscovery(config)).run())
