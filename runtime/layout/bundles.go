package layout

import (
	"bytes"
	"iter"
)

// Without returns those of some certificates that are not among others.
func Without(these, others []byte) (rest []byte) {
	known := map[string]bool{}
	for c := range certificates(others) {
		known[string(c)] = true
	}
	for c := range certificates(these) {
		if !known[string(c)] {
			rest = append(append(rest, c...), '\n')
		}
	}
	return rest
}

// certificates yields the text of each. Decoding two bundles would be a twentieth of a workspace's start.
func certificates(bundle []byte) iter.Seq[[]byte] {
	const begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
	return func(yield func([]byte) bool) {
		for part := range bytes.SplitAfterSeq(bundle, []byte(end)) {
			if i := bytes.LastIndex(part, []byte(begin)); i >= 0 && !yield(part[i:]) {
				return
			}
		}
	}
}
