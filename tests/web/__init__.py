"""HTTP: the server, routes and views, and the streams of clients and live pages."""
