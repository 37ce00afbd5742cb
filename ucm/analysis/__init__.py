"""Offline tools: sizing from request traces, and reports from server logs."""
