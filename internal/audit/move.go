package audit

import (
	"encoding/json"
	"strconv"
	"strings"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

func askOf(c *wire.Command) (ask state.Ask) {
	_ = json.Unmarshal(c.Body, &ask) // This member has just encoded it.
	return ask
}

// moveRequest records that a step of a move was asked for. The leader carries it out later.
func (l *Log) moveRequest(e Event, ask state.Ask) {
	e.Kind = "move"
	e.Details = []Detail{{"change", ask.Action}, {"force", strconv.FormatBool(ask.Force)}}
	if len(ask.Source.URLs) > 0 {
		e.Details = append(e.Details, Detail{"urls", strings.Join(ask.Source.URLs, ",")})
	}
	l.Record(&e)
}
