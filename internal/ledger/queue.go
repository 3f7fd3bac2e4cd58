package ledger

import "slices"

// QueueEntry lets a request get its place in the queue back when it is retried after a restart of the daemon.
type QueueEntry struct {
	Request  string `json:"request"`
	Resource string `json:"resource"`
	Count    int    `json:"count"`
	Since    Uptime `json:"sinceUptime"`
}

// PlaceOf returns a request's place in the queue, if it has one.
func (s State) PlaceOf(request string) (QueueEntry, bool) {
	if i := slices.IndexFunc(s.Queue, func(place QueueEntry) bool { return place.Request == request }); i >= 0 {
		return s.Queue[i], true
	}
	return QueueEntry{}, false
}

// ForgetPlace removes a request's place in the queue.
func (s *State) ForgetPlace(request string) {
	s.Queue = slices.DeleteFunc(s.Queue, func(place QueueEntry) bool { return place.Request == request })
}
