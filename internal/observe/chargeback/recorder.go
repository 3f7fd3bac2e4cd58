// Package chargeback writes one billing record to disk for each attachment that ends.
//
// An attachment ends when it reaches the state releasing, which it never leaves. Its record is written before the
// ledger drops the attachment, so a daemon that was killed sees the end again and writes only the missing records.
//
// Records also go to the log, together with interim records of the attachments that have not ended, so that a log
// collector has the node's use even if the node is deleted without warning.
//
// No period is billed twice. An attachment ID gets one record, and the records of one GPU and one slave pod
// do not overlap, even if the GPU was moved or the attachment was rebuilt under a new ID after the ledger was lost.
package chargeback

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const (
	// heartbeatInterval bounds the time that goes unbilled when the node loses power.
	heartbeatInterval = time.Minute
	// maxUnwritten bounds the records that are kept in memory while the disk is full.
	maxUnwritten = 10000

	// heartbeatFile's modification time is when the daemon was last seen running with an attachment.
	heartbeatFile = ".alive"
	// retainedFile has a copy of [Recorder.retained].
	retainedFile = ".retained"
)

// Recorder writes records to a directory.
type Recorder struct {
	dir string
	log *slog.Logger
	// lastHeartbeat is the last heartbeat of an earlier run of the daemon.
	lastHeartbeat time.Time
	// unwrittenCount is len(unwritten). A metrics scrape reads it, and must not wait for mu.
	unwrittenCount atomic.Int64

	// mu is held while records are written, so taking it can block for as long as the disk does.
	mu        sync.Mutex
	previous  []api.Attachment
	unwritten []Record
	// retained are the written records whose attachment or slave pod may still exist. Operators remove the files
	// of past months, and without this copy the periods in those files could be billed again.
	retained        []Record
	retainedChanged bool
	// fresh has the attachments that this run of the daemon saw before they started. No earlier record can
	// cover them, so their detach does not have to search the files.
	fresh map[string]bool
}

// Open returns a recorder for dir. The directory is created when it is first needed.
func Open(dir string, log *slog.Logger) *Recorder {
	rec := &Recorder{dir: dir, log: log}
	if info, err := os.Stat(filepath.Join(dir, heartbeatFile)); err == nil {
		rec.lastHeartbeat = info.ModTime()
	}
	// Ignoring the error is safe: the monthly files have the same records, unless they were removed.
	rec.retained, _ = readRecords(filepath.Join(dir, retainedFile), func([]byte) bool { return true })
	return rec
}

// Update takes all of the node's attachments, and returns once each that has ended has a record. It keeps the slice.
// The caller may skip states, but must show an attachment as releasing before dropping it.
func (rec *Recorder) Update(attachments []api.Attachment) {
	now := time.Now()
	rec.mu.Lock()
	defer rec.mu.Unlock()
	// An attachment vanishes without ending when the daemon reloads a ledger that was lost.
	for _, old := range rec.previous {
		if _, exists := find(attachments, old.ID); IsBilled(old) && !exists {
			rec.bill(newRecord(old, now), rec.previous)
		}
	}
	for _, a := range attachments {
		if old, _ := find(rec.previous, a.ID); ended(a) && !ended(old) {
			rec.bill(rec.finalRecord(a, attachments, now), attachments)
		}
	}
	fresh := map[string]bool{}
	for _, a := range attachments {
		fresh[a.ID] = a.AttachedAt.IsZero() || rec.fresh[a.ID] && IsBilled(a)
	}
	rec.previous, rec.fresh = attachments, fresh
}

// An attach that was undone has no start time, so it is neither running nor ended.
// IsBilled reports whether an attachment's time counts at present.
func IsBilled(a api.Attachment) bool { return !a.AttachedAt.IsZero() && a.State != api.StateReleasing }

func ended(a api.Attachment) bool { return !a.AttachedAt.IsZero() && a.State == api.StateReleasing }

func find(attachments []api.Attachment, id string) (api.Attachment, bool) {
	if i := slices.IndexFunc(attachments, func(a api.Attachment) bool { return a.ID == id }); i >= 0 {
		return attachments[i], true
	}
	return api.Attachment{}, false
}

// finalRecord describes an attachment that has just been seen to end.
func (rec *Recorder) finalRecord(a api.Attachment, all []api.Attachment, now time.Time) Record {
	switch a.Reason {
	case reasonRebooted: // Nobody is billed for the time that the node was down.
		return newRecord(a, rec.lastHeartbeat)
	case reasonMoved:
		// The source of a move has already handed over its slave pod.
		old, _ := find(rec.previous, a.ID)
		a.SlavePod = old.SlavePod
		// A slow disk or a crash can delay this call until long after the destination's period began.
		if destination, ok := moveDestination(a, all); ok {
			a.SlavePod = destination.SlavePod
			return newRecord(a, destination.AttachedAt)
		}
	}
	return newRecord(a, now)
}

// bill writes the part of r that no earlier record covers. peers are the attachments that existed together with r's.
func (rec *Recorder) bill(r Record, peers []api.Attachment) {
	var err error
	if !rec.fresh[r.ID] {
		var earlier []Record
		var due bool
		earlier, err = search(rec.dir, r)
		if r, due = unbilledPart(r, slices.Concat(earlier, rec.retained, rec.unwritten), peers); !due {
			return
		}
	}
	if err == nil {
		err = rec.write(r)
	}
	rec.logFinal(r)
	if err != nil {
		rec.log.Error("cannot write a chargeback record: it is only in the log until a retry succeeds", "id", r.ID, "error", err)
		rec.setUnwritten(append(rec.unwritten[max(0, len(rec.unwritten)+1-maxUnwritten):], r))
	}
}

func (rec *Recorder) write(r Record) error {
	if err := appendRecord(rec.dir, r); err != nil {
		return err
	}
	rec.retained, rec.retainedChanged = append(rec.retained, r), true
	return nil
}

func (rec *Recorder) setUnwritten(records []Record) {
	rec.unwritten = records
	rec.unwrittenCount.Store(int64(len(records)))
}

// Unwritten returns the number of records that could not be written yet. It never blocks.
func (rec *Recorder) Unwritten() int { return int(rec.unwrittenCount.Load()) }

// Run retries failed writes, records heartbeats and logs interim records until ctx ends. It does each once more before it returns.
func (rec *Recorder) Run(ctx context.Context) {
	var logging sync.WaitGroup
	defer logging.Wait()
	logging.Go(func() { rec.logInterimRecords(ctx) })
	for tick := time.Tick(heartbeatInterval); ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case <-tick:
		}
		for rec.retryOne() {
		}
		if err := rec.heartbeat(); err != nil {
			rec.log.Warn("cannot record a heartbeat, so a reboot would end chargeback records too early", "error", err)
		}
		if err := rec.saveRetained(); err != nil {
			rec.log.Warn("cannot save the recent chargeback records: keep the monthly files until this is fixed", "error", err)
		}
	}
}

// retryOne reports whether it has written a record. It holds the lock for one record only, because Update may be waiting.
func (rec *Recorder) retryOne() bool {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if len(rec.unwritten) == 0 {
		return false
	}
	r := rec.unwritten[0]
	// The record is already in the file if only the sync failed.
	earlier, err := search(rec.dir, r)
	if err == nil && !hasID(earlier, r.ID) {
		err = rec.write(r)
	}
	if err != nil {
		return false
	}
	rec.setUnwritten(rec.unwritten[1:])
	return true
}

func (rec *Recorder) heartbeat() error {
	rec.mu.Lock()
	needed := slices.ContainsFunc(rec.previous, IsBilled)
	rec.mu.Unlock()
	if !needed {
		return nil
	}
	return touch(filepath.Join(rec.dir, heartbeatFile))
}

// saveRetained runs with the heartbeat instead of in Update, so that a detach does not wait for a second sync.
func (rec *Recorder) saveRetained() error {
	rec.mu.Lock()
	if !rec.retainedChanged {
		rec.mu.Unlock()
		return nil
	}
	rec.retained = slices.DeleteFunc(rec.retained, func(r Record) bool {
		return !slices.ContainsFunc(rec.previous, func(a api.Attachment) bool { return a.ID == r.ID || r.reservedBy(a.SlavePod) })
	})
	records := slices.Clone(rec.retained)
	rec.retainedChanged = false
	rec.mu.Unlock()

	err := replaceRecords(filepath.Join(rec.dir, retainedFile), records)
	if err != nil {
		rec.mu.Lock()
		rec.retainedChanged = true
		rec.mu.Unlock()
	}
	return err
}
