package loader

import (
	"bytes"
	"encoding/binary"
)

// CacheFile is what ldconfig writes.
const CacheFile = "/etc/ld.so.cache"

const (
	// Before glibc 2.32 ldconfig put a table in libc5's format first.
	oldMagic                    = "ld.so-1.7.0"
	oldHeaderSize, oldEntrySize = 16, 12

	magic                 = "glibc-ld.so.cache1.1"
	headerSize, entrySize = 48, 24

	maxPath = 4096
)

// Cached returns the path that a cache gives for a library, or "". The cache may be any bytes.
// Like the loader, it takes the first entry: if that file is missing, the loader tries no other.
func (a Arch) Cached(cache []byte, soname string) string {
	number := func(at int) uint64 { return uint64(binary.NativeEndian.Uint32(cache[at:])) }
	if len(cache) >= oldHeaderSize && bytes.HasPrefix(cache, []byte(oldMagic)) {
		end := (oldHeaderSize + number(oldHeaderSize-4)*oldEntrySize + 7) &^ 7
		cache = cache[min(end, uint64(len(cache))):]
	}
	if len(cache) < headerSize || !bytes.HasPrefix(cache, []byte(magic)) {
		return ""
	}
	from := func(offset uint64) []byte { return cache[min(offset, uint64(len(cache))):] }
	key := []byte(soname + "\x00")
	for at, left := headerSize, number(len(magic)); left > 0 && at+entrySize <= len(cache); at, left = at+entrySize, left-1 {
		if number(at) == uint64(a.cacheFlags) && bytes.HasPrefix(from(number(at+4)), key) {
			value := from(number(at + 8))
			return string(value[:max(0, bytes.IndexByte(value[:min(len(value), maxPath)], 0))])
		}
	}
	return ""
}
