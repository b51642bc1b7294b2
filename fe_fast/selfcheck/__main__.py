from .server import serve_requests

serve_requests()
