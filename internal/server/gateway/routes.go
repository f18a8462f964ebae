package gateway

import (
	"errors"
	"fmt"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tenure-db/tenure/internal/api/lockpb"
)

// route is the gRPC method behind a path.
type route struct {
	method                            string
	request, response                 protoreflect.MessageType
	streamsRequests, streamsResponses bool
}

// loadRoutes reads the paths from the services' own HTTP annotations, so a
// method cannot be forgotten. The keys leave out the version prefix.
func loadRoutes() (map[string]route, error) {
	routes := map[string]route{}
	for _, sample := range []proto.Message{&pb.RangeRequest{}, &lockpb.LockRequest{}, &lockpb.CampaignRequest{}} {
		services := sample.ProtoReflect().Descriptor().ParentFile().Services()
		for i := range services.Len() {
			methods := services.Get(i).Methods()
			for j := range methods.Len() {
				if err := addRoute(routes, methods.Get(j)); err != nil {
					return nil, err
				}
			}
		}
	}
	return routes, nil
}

func addRoute(routes map[string]route, m protoreflect.MethodDescriptor) error {
	rule, _ := proto.GetExtension(m.Options(), annotations.E_Http).(*annotations.HttpRule)
	if rule == nil {
		return nil // RangeStream has no JSON form
	}
	request, requestErr := lockpb.FindMessage(m.Input().FullName())
	response, responseErr := lockpb.FindMessage(m.Output().FullName())
	if err := errors.Join(requestErr, responseErr); err != nil {
		return fmt.Errorf("gateway route for %s: %w", m.FullName(), err)
	}
	for _, binding := range append([]*annotations.HttpRule{rule}, rule.GetAdditionalBindings()...) {
		routes[strings.TrimPrefix(binding.GetPost(), "/v3/")] = route{
			method:  fmt.Sprintf("/%s/%s", m.Parent().FullName(), m.Name()),
			request: request, response: response,
			streamsRequests: m.IsStreamingClient(), streamsResponses: m.IsStreamingServer(),
		}
	}
	return nil
}
