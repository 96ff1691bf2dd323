# For Envoy's `http_filters`, before the router. The cluster `paceline` is `paceline serve --decide`.
- name: envoy.filters.http.ext_authz
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
    # The headers that the policy's keys are read from. Never list X-Forwarded-Uri or X-Forwarded-Method, with which
    # a client could choose its own route.
    allowed_headers:
      patterns:
        - exact: x-api-key
        - exact: x-forwarded-for
    http_service:
      server_uri: { uri: "http://127.0.0.1:8080", cluster: paceline, timeout: 1s }
      authorization_response:
        allowed_client_headers_on_success:
          patterns:
            - prefix: ratelimit
            - exact: retry-after
