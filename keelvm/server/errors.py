"""The error that a server's request ends in."""


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message.encode(errors="backslashreplace").decode()
