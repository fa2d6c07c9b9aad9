"""The things under test: functions, engines, servers and their saved output."""
