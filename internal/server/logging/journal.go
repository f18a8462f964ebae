package logging

import (
	"encoding/json"
	"io"
	"strings"

	"github.com/coreos/go-systemd/v22/journal"
)

var priorities = map[string]journal.Priority{
	"debug": journal.PriDebug,
	"info":  journal.PriInfo,
	"warn":  journal.PriWarning,
	"error": journal.PriErr,
	"fatal": journal.PriCrit,
}

// A journalWriter hands each JSON record to systemd's journal, at the priority
// of its level. What the journal does not take goes to the fallback.
type journalWriter struct {
	send     func(message string, p journal.Priority, fields map[string]string) error
	fallback io.Writer
}

func newJournal(fallback io.Writer) journalWriter { return journalWriter{journal.Send, fallback} }

func (w journalWriter) Write(record []byte) (int, error) {
	var fields struct{ Level string }
	_ = json.Unmarshal(record, &fields) // A record with no usable level counts as info.
	priority, ok := priorities[fields.Level]
	if !ok {
		priority = journal.PriInfo
	}
	if err := w.send(strings.TrimSuffix(string(record), "\n"), priority, map[string]string{"SYSLOG_IDENTIFIER": "tenure"}); err != nil {
		return w.fallback.Write(record)
	}
	return len(record), nil
}
