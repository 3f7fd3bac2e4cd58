package chargeback

import (
	"context"
	"encoding/json"
	"slices"
	"time"
)

const (
	// interimInterval bounds the time that the log lacks when the node vanishes.
	interimInterval = 5 * time.Minute
	// reasonRunning marks an interim record. It never appears in the files.
	reasonRunning = "running"
)

// logFinal logs the record of an attachment that has ended. Scripts read the separate keys, so they stay beside the whole record.
func (rec *Recorder) logFinal(r Record) {
	rec.log.Info("chargeback", "id", r.ID, "pod", r.Namespace+"/"+r.Pod, "container", r.Container, "gpu", r.GPU,
		"start", r.Start, "end", r.End, "seconds", r.Seconds, "reason", r.Reason, "record", encode(r))
}

// logInterimRecords logs what each running attachment has used so far, periodically and once more when ctx ends.
// The message is not "chargeback", because scripts add up the lines that have that message.
func (rec *Recorder) logInterimRecords(ctx context.Context) {
	tick := time.Tick(interimInterval)
	for stopping := false; !stopping; {
		select {
		case <-ctx.Done():
			stopping = true
		case <-tick:
		}
		for _, r := range rec.interimRecords() {
			rec.log.Info("usage", "record", encode(r))
		}
	}
}

func (rec *Recorder) interimRecords() (records []Record) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	now, earlier := time.Now(), slices.Concat(rec.retained, rec.unwritten)
	for _, a := range rec.previous {
		// An attachment from before a reboot is billed only until the last heartbeat, however long its cleanup takes.
		if IsBilled(a) && a.Reason != reasonRebooted {
			a.Reason = reasonRunning
			if r, due := unbilledPart(newRecord(a, now), earlier, rec.previous); due {
				records = append(records, r)
			}
		}
	}
	return records
}

func encode(r Record) string {
	text, _ := json.Marshal(r) // Only a year beyond 9999 could fail.
	return string(text)
}
