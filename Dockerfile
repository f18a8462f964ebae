FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY internal internal
ARG TARGETARCH
# The link serves manifests whose command is "etcd".
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /out/usr/local/bin/tenure ./cmd/tenure \
 && ln -s tenure /out/usr/local/bin/etcd \
 && install -d -m 1777 /out/tmp \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs/ca-certificates.crt
# Runbooks exec these. The module in tools/ pins their version.
COPY tools/go.mod tools/go.sum tools/
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -C tools -trimpath -ldflags='-s -w' -o /out/usr/local/bin/ \
    go.etcd.io/etcd/etcdctl/v3 go.etcd.io/etcd/etcdutl/v3

FROM scratch
COPY --from=build /out /
ENV PATH=/usr/local/bin
# The data goes to NAME.etcd in here, unless --data-dir says otherwise.
WORKDIR /var/lib/tenure
VOLUME /var/lib/tenure
EXPOSE 2379 2380
# As in etcd's image: no entry point, and only loopback is served until
# ETCD_LISTEN_CLIENT_URLS or its flag opens the port.
CMD ["tenure"]
