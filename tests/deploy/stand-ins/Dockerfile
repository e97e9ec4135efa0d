# Stand-ins for the official images, which a test cannot count on pulling. images.py fills the context.
FROM scratch AS base
# Every image of a test inherits the label, by which it is removed.
ARG TEST
LABEL muster-test=${TEST}
COPY base/ /
RUN chmod 1777 /tmp

FROM base AS nats
COPY nats-server /usr/local/bin/
RUN ln -s "$(command -v busybox)" /usr/local/bin/wget

FROM base AS jaeger
COPY collector jaeger /usr/local/bin/
ENTRYPOINT ["jaeger"]

FROM base AS rust
COPY cargo /usr/local/bin/
COPY prebuilt/ /prebuilt/
