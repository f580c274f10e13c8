package cli_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/packages"
)

// Compiling the libraries for each platform takes minutes, so this checks our own code against their declarations.
func TestTheProgramsTypeCheckOnEveryPlatform(t *testing.T) {
	own, err := filepath.Abs("..")
	require.NoError(t, err)
	parse := func(files *token.FileSet, name string, source []byte) (*ast.File, error) {
		file, err := parser.ParseFile(files, name, source, parser.SkipObjectResolution)
		for _, declaration := range file.Decls {
			if f, ok := declaration.(*ast.FuncDecl); ok && !within(name, own) {
				f.Body = nil
			}
		}
		return file, err
	}
	for platform, programs := range map[string][]string{
		"darwin/arm64": {"./meshd", "./meshctl"}, "windows/amd64": {"./meshd", "./meshctl"}, "linux/arm64": {"./meshd", "./meshctl", "./meshd-guest", "./meshd-shim"},
	} {
		system, processor, _ := strings.Cut(platform, "/")
		loaded, err := packages.Load(&packages.Config{
			Mode: packages.LoadAllSyntax &^ packages.NeedTypesInfo, ParseFile: parse, Env: append(os.Environ(), "GOOS="+system, "GOARCH="+processor, "CGO_ENABLED=0", "GOFLAGS=-buildvcs=false"),
		}, programs...)
		require.NoError(t, err)
		require.Len(t, loaded, len(programs))
		for p := range packages.Postorder(loaded) {
			if strings.HasPrefix(p.PkgPath, module) {
				assert.Empty(t, p.Errors, platform)
			}
		}
	}
}
