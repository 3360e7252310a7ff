import json
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "interface.json").read_text("utf-8"))
