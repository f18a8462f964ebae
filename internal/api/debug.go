package api

import (
	"fmt"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tenure-db/tenure/internal/api/accounts"
)

// describedBytes is about the most of a request that a debug record shows.
const describedBytes = 2048

// shownFields are the only texts of a request that a debug record shows. So a
// field that is added later stays out of the log until someone lists it here.
var shownFields = map[protoreflect.Name]bool{
	"key": true, "range_end": true, "name": true, "user": true, "role": true, "peerURLs": true,
}

// logRequest writes a call's debug record, under etcd's message and field names.
func (c *call) logRequest(start time.Time, took time.Duration, e *accounts.Entry) {
	var content strings.Builder
	if request, ok := c.request.(proto.Message); ok {
		describe(&content, request.ProtoReflect())
	}
	c.api.log.LogAttrs(&c.ctx, slog.LevelDebug, "request stats",
		slog.Time("start time", start),
		slog.Duration("time spent", took),
		slog.String("user", c.identity.User),
		slog.String("remote", c.identity.Address),
		slog.String("response type", c.method.name),
		slog.String("code", status.Code(e.Err).String()),
		slog.Int64("request size", e.ReceivedBytes),
		slog.Int64("response size", e.SentBytes),
		slog.String("request content", strings.TrimSpace(content.String())),
	)
}

// describe writes the fields of a request that are set, in the order declared.
func describe(b *strings.Builder, m protoreflect.Message) {
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		if !m.Has(field) || field.IsMap() {
			continue
		}
		if !field.IsList() {
			describeField(b, field, m.Get(field))
			continue
		}
		list := m.Get(field).List()
		for j := range list.Len() {
			describeField(b, field, list.Get(j))
		}
	}
}

func describeField(b *strings.Builder, field protoreflect.FieldDescriptor, value protoreflect.Value) {
	if b.Len() >= describedBytes {
		return
	}
	name := field.Name()
	switch field.Kind() {
	case protoreflect.MessageKind:
		fmt.Fprintf(b, "%s:<", name)
		describe(b, value.Message())
		b.WriteString("> ")
	case protoreflect.BytesKind, protoreflect.StringKind:
		if shownFields[name] {
			fmt.Fprintf(b, "%s:%.*q ", name, loggedKeyBytes, value.Interface())
		} else if name == "value" && field.Kind() == protoreflect.BytesKind {
			fmt.Fprintf(b, "value_size:%d ", len(value.Bytes()))
		}
	default:
		fmt.Fprintf(b, "%s:%v ", name, value.Interface())
	}
}
