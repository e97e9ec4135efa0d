# Muster's programs. From the root of the source: docker build --file deploy/Dockerfile --tag muster:0.1.0 .
# A project goes on top of this image, with the Dockerfile that `muster deploy` writes for it.
ARG RUST_IMAGE=rust:1-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /source
# All of it, since the programs embed docs and templates.
COPY . .
RUN cargo install --locked --path . --root /out

FROM ${BASE_IMAGE}
COPY --from=build /out/bin/ /usr/local/bin/
COPY deploy/muster-probe /usr/local/bin/
# Last, since the classic builder can fail on a COPY that follows one which changed nothing.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
RUN echo 'muster:x:10001:10001::/tmp:/usr/sbin/nologin' >>/etc/passwd \
 && echo 'muster:x:10001:' >>/etc/group \
 && chmod 755 /usr/local/bin/muster-probe \
 && install --directory --owner 10001 --group 10001 /app
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /app
CMD ["muster", "--help"]
