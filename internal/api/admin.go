package api

import "github.com/tenure-db/tenure/internal/api/adminpb"

// registerAdmin adds the services of package adminpb. They need no entry in the
// table of rules: see ruleFor.
func (a *API) registerAdmin(r registrar) {
	adminpb.RegisterMoveServer(r, moveService{API: a})
	adminpb.RegisterActivityServer(r, activityService{API: a})
	adminpb.RegisterLeasesServer(r, newStoriesService(a))
}
