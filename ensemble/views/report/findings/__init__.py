"""Works out what the report says about a session. Nothing here knows of HTML."""
