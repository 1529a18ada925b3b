import asyncio
import os

import msgspec

from shoal.agent.agent import Agent
from shoal.agent.seeker import FolderSeeker
from shoal.control.messages import AGENT_VARIABLE, AgentConfig

config = msgspec.json.decode(os.environ.pop(AGENT_VARIABLE), type=AgentConfig)
asyncio.run(Agent(FolderSeeker(config)).run())
