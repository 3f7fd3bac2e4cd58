package config

import (
	"strings"
	"testing"
)

func TestPastedOrOddlySavedFileNamesTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"\nsocket = “/s”":                              ":2: socket: unexpected character U+201C '“': retype it",
		"socket =\u00a0'/s'":                           ":1: socket: unexpected character U+00A0: retype it",
		"\r\n\u00a0socket = '/s'":                      ":2: unexpected character U+00A0: retype it",
		"# caf\xe9\n":                                  "save the file as UTF-8",
		"# a\rsocket = '/s'\r":                         "LF or CRLF",
		"socket = '/s'\rlog_level = 'info'":            "LF or CRLF",
		"[slave_pod]\n  cpu: 50m":                      ":2: cpu: toml:",
		"[slave_pod]\npriority = target":               `:2: priority: target has no quotes: write it as "target"`,
		"[chargeback]\nlabels = [team]":                `:2: labels: team has no quotes`,
		`chargeback.labels = ["a", b.io/c]`:            `b.io/c has no quotes`,
		"socket =":                                     "write each setting once",
		"socket =\r\n":                                 "write each setting once",
		"\"\\u001b\" = 1\n\"\\u001b\" = 1":             `key \x1b is already defined`,
		"socket = '/" + strings.Repeat("s", 107) + "'": ":1: socket: a socket's path has at most 107 bytes",
	} {
		if _, err := loadText(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %s", text, err, want)
		}
	}
}
