# For Traefik's file provider: asks `paceline serve --decide` on port 8080 about each request to the API on port 3000.
# A refusal reaches the client whole. On a success, Traefik can hand the headers to the API only.
http:
  routers:
    api:
      rule: PathPrefix(`/`)
      middlewares: [paceline]
      service: api
  middlewares:
    paceline:
      forwardAuth:
        address: http://127.0.0.1:8080
        authResponseHeadersRegex: (?i)^RateLimit
  services:
    api:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
