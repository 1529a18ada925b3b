import asyncio
import os

import msgspec

from shoal.agent.agent import Agent
from shoal.control.messages import AGENT_VARIABLE, AgentConfig

asyncio.run(Agent(msgspec.json.decode(os.environ.pop(AGENT_VARIABLE), type=AgentConfig)).run())
