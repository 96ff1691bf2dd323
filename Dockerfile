FROM rust:1.95-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source/crates/paceline-cli --root /built

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/paceline
COPY --from=build /built/bin/paceline /usr/local/bin/
USER 10001:10001
WORKDIR /var/lib/paceline
VOLUME /var/lib/paceline
# The admin listener stays on the container's loopback until it is given an address and a token.
ENV PACELINE_LISTEN=0.0.0.0:8080
EXPOSE 8080
ENTRYPOINT ["paceline"]
