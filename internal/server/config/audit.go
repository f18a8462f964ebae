package config

import (
	"errors"
	"path/filepath"
)

// Audit holds the settings of the audit log.
type Audit struct {
	// Path is the log's file. Empty means that there is no audit log.
	Path string
	// Puts asks for a line for each put too.
	Puts     bool
	Rotation Rotation
}

func (d *draft) auditSettings() []setting {
	a := &d.Audit
	return []setting{
		{"audit-log", path(&a.Path), "", "File that gets a line of JSON for each delete, revocation, expiry, compaction, snapshot, change to auth, members or alarms, and refusal of permission."},
		{"audit-log-puts", boolean(&a.Puts), "false", "Write a line to the audit log for each put too. It never holds the value."},
		{"audit-log-rotation-config-json", parsed(kindText, &a.Rotation, parseRotation), `{"maxsize":100,"maxbackups":10}`, "Rotation of the audit log, with the fields of --log-rotation-config-json."},
	}
}

func (d *draft) checkAudit() error {
	if d.Audit.Path == "" && d.Audit.Puts {
		return errors.New("--audit-log-puts needs --audit-log")
	}
	for _, file := range d.Log.Files() {
		if d.Audit.Path != "" && filepath.Clean(file) == filepath.Clean(d.Audit.Path) {
			return errors.New("--audit-log needs a file of its own, and --log-outputs names the same one")
		}
	}
	return nil
}
