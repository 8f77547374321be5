"""What the two SQL stores share in passing rows."""

import json

as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
